"""Arrays that are larger than the device, a tile at a time.

`api` is the public function, `stores` reads and writes the user's arrays, `sizing` chooses the tiles, `tile_arrays` is
their device memory, and `loop` keeps them moving.
"""
