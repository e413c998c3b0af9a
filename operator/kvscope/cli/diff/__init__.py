"""`kvscope diff`: what files would do to a live namespace, worked out by the operator's own `plan/`.

`overlay` makes two worlds: one of the `baselines`, and that with the files applied. `forecast` plans each to
its end, with `answers` in place of the operator's polling. `compare` puts them side by side, as a `report`.
Nothing is written, and neither the root key nor a bundle is read: both plans use one throwaway key.
"""
