"""Who may call, and who shares with whom. It needs nothing from content or rollouts to revoke."""
