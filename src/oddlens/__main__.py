from oddlens.cli import main

main()
