from truefold.cli.main import main

main()
