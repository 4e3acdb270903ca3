/* conda-forge's PostgreSQL headers include this file, which glibc has merged into locale.h. */
#include <locale.h>
