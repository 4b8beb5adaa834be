from autorel.cli import main

main()
