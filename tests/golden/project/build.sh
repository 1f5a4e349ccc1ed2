set -eu
mkdir -p "$MANYBUILD_PREFIX/lib"
if [ "$ACCEL" = cpu ]; then
  $CXX -fPIC -DANSWER="$ANSWER" -c answer.cpp -o answer.o
  $CXX -shared answer.o -lbz2 -Wl,-soname,libtiny.so -o "$MANYBUILD_PREFIX/lib/libtiny.so"
else
  nvcc -Xcompiler=-fPIC -c kernel.cu -o kernel.o
  nvcc -shared kernel.o -o "$MANYBUILD_PREFIX/lib/libtiny.so"
fi
