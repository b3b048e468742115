"""kopf handlers. They only enqueue."""
