"""Scores predicted labels, beside baselines that learn from the same examples."""
