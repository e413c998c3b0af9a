import pytest

from kvscope_runtime.cache.accounts import Account, Visit, set_budgets
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.contract.bundle import Amount, Budget
from kvscope_runtime.contract.engine import Stamp


@pytest.mark.parametrize(
    ("amount", "blocks"),
    [
        (Amount(share=0.29), 29),
        (Amount(share=0.005), 0),
        (Amount(tokens=1024), 32),
        (Amount(tokens=1025), 33),
    ],
)
def test_an_amount_becomes_blocks(amount, blocks):
    account = Account()
    assert (
        set_budgets({account: Budget(guaranteed=amount)}, blocks=100, pinned=0, layout=Layout.plain(32)) == 1
    )
    assert account.guaranteed == blocks


def test_guarantees_are_cut_to_their_limits_and_then_to_what_is_not_pinned():
    whole = Amount(share=1)
    budgets = {
        Account(): Budget(guaranteed=whole),
        Account(): Budget(guaranteed=whole, limit=Amount(share=0.5)),
    }
    assert set_budgets(budgets, blocks=100, pinned=25, layout=Layout.plain(32)) == 0.5
    assert [account.guaranteed for account in budgets] == [50, 25]


def test_an_owner_does_not_print_its_salt():
    visit = Visit(Stamp("hush", "tenant/a", "1", ""), Account(), prompt_tokens=1)
    assert "hush" not in repr(visit.owner)
    assert visit.owner.salt == "hush"
