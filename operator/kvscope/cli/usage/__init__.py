"""`kvscope usage`: what each tenant used in a period, for a bill."""
