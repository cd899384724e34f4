from jaxir.cli import main

main()
