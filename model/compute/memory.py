from model.compute.kv_pool import size_kv_pool as size_kv_pool
