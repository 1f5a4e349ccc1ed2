__global__ void store_answer(int *result) { *result = 42; }
