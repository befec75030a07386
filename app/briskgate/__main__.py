from briskgate.cli import main

main()
