"""The groups of scripts/bench, and the programs that they time hotfix on."""
