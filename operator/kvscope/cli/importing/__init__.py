"""`kvscope import`: from how vLLM is started today to the resources that say the same.

`inputs` finds each `Server` in shell, `docker run`, Compose or a workload. `arguments` reads its flags as
vLLM would, and `resources` turns them into objects, by the table of flags.
Whatever is not carried over leaves a note.
"""
