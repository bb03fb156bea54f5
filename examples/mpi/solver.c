/* Estimates pi in as many steps as the input deck says, shared out among the ranks. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, steps;
    double part = 0, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    FILE *deck = argc == 2 ? fopen(argv[1], "r") : NULL;
    if (!deck || fscanf(deck, "steps %d", &steps) != 1) {
        fputs("usage: solver DECK, where DECK has a line such as \"steps 1000\"\n", stderr);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    for (int step = rank; step < steps; step += size) {
        double x = (step + 0.5) / steps;
        part += 4 / (1 + x * x) / steps;
    }
    MPI_Reduce(&part, &sum, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("%.10f\n", sum);
    return MPI_Finalize();
}
