/* A library that lets its program run while the loader is locked, as a library's static constructors do. */
void while_module_loads(void);

__attribute__((constructor)) static void start(void)
{
    while_module_loads();
}
