"""Guards: where traced values came from, what was assumed of them, and the evaluator that checks it again."""
