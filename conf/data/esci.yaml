name: esci
path: null  # A folder with the official files; null downloads them.
locale: us
