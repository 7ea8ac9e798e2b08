from trackhub._cli import main

main()
