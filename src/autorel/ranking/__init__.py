"""NDCG, comparison of rankers, root causes and exports."""
