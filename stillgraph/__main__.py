from stillgraph._cli import main

main()
