from hushtune.cli.main import main

main()
