"""A function of the tensor IR to stages: what shares a dispatch, and what goes through memory."""
