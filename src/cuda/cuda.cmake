target_sources(attnkit_objects PRIVATE src/cuda/absent.c)
