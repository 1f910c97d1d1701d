from ggufsmith.cli.main import main

main()
