from ptekit.cli import main

main()
