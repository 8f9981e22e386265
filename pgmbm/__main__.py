from pgmbm.cli import main

main()
