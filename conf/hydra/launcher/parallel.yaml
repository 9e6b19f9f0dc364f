# Jobs side by side on this machine, each with its share of the cores and its own card.
defaults:
  - joblib

n_jobs: -1  # jobs at a time; -1 is one for each card, or for each core where there are no cards
