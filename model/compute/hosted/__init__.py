"""Networks made of transformers' own layers, with our kernels and our paging inside them."""
