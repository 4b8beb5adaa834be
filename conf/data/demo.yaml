name: demo
queries: 1500
