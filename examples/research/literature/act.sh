grep -i -F -e "$(cat)" notes.txt || echo "The notes have nothing on that."
