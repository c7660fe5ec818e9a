"""One module for each kind of store. The registry in ../store.py names them."""
