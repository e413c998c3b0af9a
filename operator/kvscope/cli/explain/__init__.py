"""`kvscope explain`: why a request hit or missed."""
