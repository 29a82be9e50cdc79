from draftsmith.cli.app import main

main()
