from kvscope.cli.main import main

main()
