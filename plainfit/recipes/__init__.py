"""The kinds of run that choose for the user: --model auto, zero-shot, one class and folds."""
