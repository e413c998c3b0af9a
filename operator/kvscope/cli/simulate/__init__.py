"""Replays a trace of prompts through stock LRU, kvscope's own cache code and the offline optimum.

Requests run one at a time and leave their prompt's whole blocks cached. A trace says nothing of an output's
tokens, so outputs take no room. As in vLLM, a prompt's last token is always computed.
"""

MOST_BLOCKS = 1 << 22
