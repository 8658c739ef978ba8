#pragma once

/* A line for each field and enum value that a request, reply, event or restart record can have. The caller frees it. */
char *schema_text(void);
