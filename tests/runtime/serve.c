// Runs a SavedModel through TensorFlow's C API: serve LIBRARY MODEL INPUT OUTPUT ROWS...
// For each batch size it prints the model's output for an input of 3 columns.
#include <stdio.h>
#include <stdlib.h>

#include "tensorflow/c/c_api.h"

static TF_Status* status;

static void check(void) {
  if (TF_GetCode(status) == TF_OK) return;
  fprintf(stderr, "%s\n", TF_Message(status));
  exit(1);
}

int main(int count, char** arguments) {
  const char* tag = "serve";
  status = TF_NewStatus();
  TF_LoadLibrary(arguments[1], status);
  check();
  TF_Graph* graph = TF_NewGraph();
  TF_Session* session = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), NULL, arguments[2],
                                                     &tag, 1, graph, NULL, status);
  check();
  const TF_Output input = {TF_GraphOperationByName(graph, arguments[3]), 0};
  const TF_Output output = {TF_GraphOperationByName(graph, arguments[4]), 0};

  for (int i = 5; i < count; ++i) {
    const int64_t shape[] = {atoi(arguments[i]), 3}, size = shape[0] * shape[1];
    TF_Tensor *x = TF_AllocateTensor(TF_FLOAT, shape, 2, size * sizeof(float)), *y;
    for (int j = 0; j < size; ++j) ((float*)TF_TensorData(x))[j] = j % 7 / 8.0f;
    TF_SessionRun(session, NULL, &input, &x, 1, &output, &y, 1, NULL, 0, NULL, status);
    check();
    for (int j = 0; j < TF_TensorElementCount(y); ++j) printf("%a ", ((float*)TF_TensorData(y))[j]);
    printf("\n");
    TF_DeleteTensor(x);
    TF_DeleteTensor(y);
  }
  TF_CloseSession(session, status);
  check();
  return 0;
}
