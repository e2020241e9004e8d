/* Times MPI's in-place f32 sum at each of BYTES,BYTES,..., as benches/collectives.rs times ours. */

#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WARM_UP_CALLS = 3, MIN_CALLS = 7, MAX_CALLS = 20000 };

static int rank, ranks;

static void require(int holds, const char *otherwise) {
    if (!holds) {
        fprintf(stderr, "%s\n", otherwise);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static double slowest(double seconds) {
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static double call(float *data, int count) {
    for (int i = 0; i < count; i++) data[i] = rank + 1;
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    double started = MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    double seconds = MPI_Wtime() - started;
    MPI_Barrier(MPI_COMM_WORLD);
    int wrong = 0;
    float sum = ranks * (ranks + 1) / 2;
    for (int i = 0; i < count; i++) wrong += data[i] != sum;
    require(wrong == 0, "the all-reduce gave wrong values");
    return seconds;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

int main(int argc, char **argv) {
    static double times[MAX_CALLS];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(argc == 2, "usage: all_reduce BYTES,BYTES,...");
    for (char *size = strtok(argv[1], ","); size; size = strtok(NULL, ",")) {
        long bytes = atol(size);
        int count = bytes / sizeof(float);
        float *data = malloc(bytes);
        require(data != NULL, "the buffer does not fit in memory");
        double warm = INFINITY;
        for (int i = 0; i < WARM_UP_CALLS; i++) {
            double seconds = call(data, count);
            if (seconds < warm) warm = seconds;
        }
        double fit = 0.25 / slowest(warm);
        int calls = fit < MIN_CALLS ? MIN_CALLS : fit > MAX_CALLS ? MAX_CALLS : fit;
        for (int i = 0; i < calls; i++) times[i] = call(data, count);
        qsort(times, calls, sizeof *times, ascending);
        double median = slowest(times[calls / 2]);
        if (rank == 0) printf("{\"bytes\": %ld, \"seconds\": %g}\n", bytes, median);
        free(data);
    }
    MPI_Finalize();
    return 0;
}
