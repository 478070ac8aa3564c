set -e
echo "What is known:"
reach call literature -
echo "What we measured:"
reach call experiments 1,8
