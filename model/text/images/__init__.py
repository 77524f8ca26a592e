"""The server's half of multimodal input: from a message's image to tokens and tiles of pixels.

    1. `ImageProcessor.inspect` decodes each image, to check it and to choose its grid of tiles.
    2. The chat template is rendered with a numbered mark in each image's place (marks.py).
    3. Each mark is replaced by the image's placeholder tokens (tiling.py, and a module a family).
    4. `ImageProcessor.with_tiles` cuts the tiles, which the worker's vision encoder embeds.

Step 4 waits until the prompt is known to fit, since tiles are far larger than the files.
"""
