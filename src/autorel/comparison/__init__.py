"""Rankers measured and compared: NDCG, intervals, verdicts and causes."""
