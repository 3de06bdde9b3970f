def best_two(scores):
    kept = scores[scores > 0.5]
    return kept.topk(min(len(kept), 2)).values
