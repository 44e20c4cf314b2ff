import type { Bucket } from "../feed/records";

const STRATEGIES = { "all-gather": "rows gathered", "by-owner": "rows summed by owner", dense: "sent dense" };

/** A bucket's recipe in words, leaving out what is the default or does not apply to it. */
export function recipeWords({ recipe, layout, dtype }: Bucket): string {
  if (recipe.custom !== null) return "custom";
  const words: string[] = [recipe.total];
  const wire = layout === "dense" ? (recipe.wire ?? dtype) : dtype;
  if (wire !== dtype) words.push(`${wire} on the wire`);
  if (!recipe.accumulate_f32 && wire.endsWith("float16")) words.push("summed in 16 bits");
  if (layout === "dense" && recipe.predivide !== 1) words.push(`divided by ${recipe.predivide} first`);
  if (layout === "sparse" && recipe.sparse !== null) words.push(STRATEGIES[recipe.sparse]);
  return words.join(", ");
}
