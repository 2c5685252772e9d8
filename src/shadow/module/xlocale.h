/* conda-forge's server headers include this file, which glibc has since merged into locale.h. */
#include <locale.h>
