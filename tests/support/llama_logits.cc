// llama_logits MODEL ID... writes llama.cpp's logits for each token, as f32, with nothing held in 16 bits.
#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int count, char** arguments) {
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = 64;
  settings.n_threads = settings.n_threads_batch = 1;
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, settings);
  if (!context) return 1;
  const int vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int i = 2; i < count; ++i) {
    llama_token token = std::atoi(arguments[i]);
    if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
    std::fwrite(llama_get_logits_ith(context, -1), sizeof(float), vocab, stdout);
  }
}
