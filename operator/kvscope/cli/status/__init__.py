"""`kvscope status`: what is going on in a namespace."""
