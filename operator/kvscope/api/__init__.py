"""The five kinds, and the CRDs generated from them."""
