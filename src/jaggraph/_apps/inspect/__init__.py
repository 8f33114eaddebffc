"""`jaggraph inspect`: what unknown files hold, what will hurt, and a config to start from."""
