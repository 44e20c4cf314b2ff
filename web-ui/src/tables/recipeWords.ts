import type { Bucket, SparseStrategy } from "../api/schema";
import { countOf } from "../format";

const STRATEGIES = { "all-gather": "gathered", "by-owner": "by owner", dense: "sent dense" };

/** A bucket's recipe in words, leaving out what is the default or does not apply to it. */
export function recipeWords({ recipe, layout, dtype }: Bucket): string {
  if (recipe.custom !== null) return "custom";
  const words: string[] = layout === "sparse" ? ["sparse", recipe.total] : [recipe.total];
  const wire = recipe.wire ?? dtype;
  if (wire !== dtype) words.push(`via ${wire}`);
  if (recipe.sparse_bits) words.push(`in ${recipe.sparse_bits} bits`);
  if (!recipe.accumulate_f32 && wire.endsWith("float16")) words.push("summed in 16 bits");
  if (layout === "dense" && recipe.predivide !== 1) words.push(`divided by ${recipe.predivide} first`);
  if (layout === "sparse" && recipe.sparse !== null) words.push(`always ${STRATEGIES[recipe.sparse]}`);
  return words.join(", ");
}

/** The rows that a sparse bucket touched, and how they travelled. */
export function rowWords(rows: number, strategy: SparseStrategy | null): string {
  return `${countOf(Math.round(rows), "row")}${strategy === null ? "" : `, ${STRATEGIES[strategy]}`}`;
}
