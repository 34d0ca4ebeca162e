from lendstream.cli import main

main()
