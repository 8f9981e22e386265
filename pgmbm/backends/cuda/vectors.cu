// Work on vectors of parameters.
#include "common.cuh"

KERNEL move(double* values, float* velocity, const float* gradient, const float* decay, int count,
            double rate, double momentum) {
    OVER_GRID(i, count)
        momentum_step(values[i], velocity[i], gradient[i], decay[i], rate, momentum);
}

// One level of a sparse product: a sum for each run of entries. Unlike cuSPARSE's, its order is
// fixed. Null `data` stands for ones, and null `columns` for each entry's own place.
KERNEL sum_runs(const int* starts, int n_runs, const int* places, const float* data,
                const int* columns, const double* vector, double* sums) {
    OVER_GRID(run, n_runs) {
        double total = 0;
#pragma unroll 4
        for (int entry = starts[run]; entry < starts[run + 1]; ++entry)
            total += data ? data[places[entry]] * vector[columns[entry]] : vector[entry];
        sums[run] = total;
    }
}
